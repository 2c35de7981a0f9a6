"""Which components produce a logit: DLA, CWA and the logit lens."""
