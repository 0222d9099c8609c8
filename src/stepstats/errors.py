"""The errors that stepstats raises on purpose. Each message is one line, fit to show a user."""


class StepstatsError(Exception):
    """Bad input or usage: a file that cannot be read, or a question that it cannot answer."""


class RecordingWarning(UserWarning):
    """A step could not be recorded in full. The program being recorded goes on."""
