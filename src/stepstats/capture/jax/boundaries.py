"""What `stepstats record` does for JAX. Any jitted call could be the step, so the user says."""

from ..job import Job

ADVICE = """\
To record a jitted JAX function, install stepstats in the script's own environment, add these
lines, and run the script with python:

    import stepstats
    recorder = stepstats.Recorder("runs/base", skip=1, steps=3)
    result = recorder.run(train_step, *args)  # in place of train_step(*args)

For op times alone, with nothing installed, put a few steps under
`with jax.profiler.trace("logs"):` and give stepstats the .xplane.pb file in logs."""


def hook(job: Job) -> None:
    job.advice["jax"] = ADVICE
