"""Finding, watching and stopping the ranks of a job.

May import `config` and the layers below it.
"""
