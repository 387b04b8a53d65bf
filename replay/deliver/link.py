"""An open line to a destination, for sending and for reading back."""

from collections.abc import Iterable

import polars as pl

from replay.deliver.courier import Courier
from replay.deliver.http import Client
from replay.deliver.parcels import Packer
from replay.deliver.readback import Reader
from replay.deliver.scope import Scope


class Link:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        store, destination, terms = scope.job.store, scope.destination, scope.terms
        self._client = Client(destination, store.config, store.watcher)
        self._packer = Packer(destination.content_type, destination.resource)
        self.reader: Reader | None = None
        if destination.read_url and not terms.dry_run:
            self.reader = Reader(self._client, scope.ledger, terms.retry_for, store.watcher)
        #: One for each call of `send`, also if it raised.
        self.couriers: list[Courier] = []

    def send(self, batches: Iterable[pl.DataFrame]) -> Courier:
        scope, store = self._scope, self._scope.job.store
        courier = Courier(
            self._client, self._packer, scope.ledger, scope.terms.retry_for, store.watcher
        )
        self.couriers.append(courier)
        courier.deliver(
            self._packer.parcels(batches, store.workers, scope.destination.is_future_agi)
        )
        return courier

    @property
    def rejected(self) -> int:
        return sum(courier.rejected for courier in self.couriers)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(p for courier in self.couriers for p in courier.problems))

    def close(self) -> None:
        self._client.close()
