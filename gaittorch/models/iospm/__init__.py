"""IOSPM: Makihara et al., "Gait recognition using images of oriented smooth pseudo motion".

In the paper's order, the modules are `flow` (section II-A), `smoothing` (II-B), `orientation`
(II-C), `matching` (III), `score_fusion` (IV) and `model`.
"""
