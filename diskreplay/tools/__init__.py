"""Whole-store jobs: merge, resample, convert, verify, repair, describe, flag and report, and the viewer."""
