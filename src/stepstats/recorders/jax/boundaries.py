"""What `stepstats record` does for JAX. Any jitted call could be the step, so the user says."""

from stepstats.recorders.hooks import Steps

ADVICE = """\
To record a jitted JAX function, add these lines and run the script with Python:

    import stepstats
    recorder = stepstats.Recorder("runs/base", skip=1, steps=3)
    result = recorder.run(train_step, *args)  # in place of train_step(*args)"""


def hook(steps: Steps) -> None:
    steps.advice["jax"] = ADVICE
