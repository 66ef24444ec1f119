"""The enrolled subjects, for any method.

`store` holds their templates, `routing` assigns probes to views, and `gallery` scores them.
`decision` normalises those scores for open-set use, with parameters that `calibration` estimates.
`serialization` writes and reads all of that.
"""
