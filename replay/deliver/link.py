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
        job, destination, terms = scope.job, scope.destination, scope.terms
        self._client = Client(destination, job.config, job.watcher)
        self._packer = Packer(destination.content_type, destination.resource)
        self.reader: Reader | None = None
        if destination.read_url and not terms.dry_run:
            self.reader = Reader(self._client, scope.ledger, terms.retry_for, job.watcher)
        #: One for each call of `send`, also if it raised.
        self.couriers: list[Courier] = []

    def send(self, batches: Iterable[pl.DataFrame]) -> Courier:
        scope, job = self._scope, self._scope.job
        courier = Courier(
            self._client, self._packer, scope.ledger, scope.terms.retry_for, job.watcher
        )
        self.couriers.append(courier)
        courier.deliver(self._packer.parcels(batches, job.workers, scope.destination.is_future_agi))
        return courier

    @property
    def rejected(self) -> int:
        return sum(courier.rejected for courier in self.couriers)

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(p for courier in self.couriers for p in courier.problems))

    def close(self) -> None:
        self._client.close()
