"""What any job runs on: the disk, remote files, workers and progress."""
