"""What runs inside the user's process. It observes and stores, and works nothing out.

A job loads a copy of this package as `stepstats_capture`, in an environment that has no
stepstats. So every import here is relative, of the standard library, or of a runtime that the job
has already imported, and the code runs on Python 3.10.
"""
