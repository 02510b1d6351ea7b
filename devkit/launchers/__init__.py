"""Finding, watching and stopping the ranks of a job."""
