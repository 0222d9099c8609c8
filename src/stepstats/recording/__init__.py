"""Our side of a recording: the Recorder, the launcher, and raw files made into step files."""
