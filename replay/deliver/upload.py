"""The upload job. With nothing new it ends here, before anything heavy is imported."""

from contextlib import nullcontext

from replay.deliver.backends.base import Backend
from replay.deliver.destination import Destination
from replay.deliver.options import UploadOptions
from replay.deliver.progress import Progress
from replay.deliver.result import UploadResult
from replay.errors import ReplayError
from replay.job import Job


def upload(job: Job, backend: Backend, options: UploadOptions) -> UploadResult:
    with Destination(job.config, backend, options, job.watcher) as destination:
        progress = Progress(job, destination)
        try:
            if not _has_work(destination, progress):
                return progress.result().ended_by(None)
        except ReplayError as error:
            return progress.result().ended_by(error)

        from replay.deliver.run import UploadRun

        with nullcontext() if options.dry_run else destination.ledger.exclusive():
            return UploadRun(job, destination, progress).upload()


def _has_work(destination: Destination, progress: Progress) -> bool:
    if progress.unfinished():
        return True
    if destination.options.dry_run:
        return bool(destination.options.set_aside)
    has_open_questions = destination.options.set_aside or destination.open_requests()
    return bool(has_open_questions) or not destination.is_as_recorded()
