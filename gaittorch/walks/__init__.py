"""Tracking: from the masks of a recording to the tracklets of its subjects."""
