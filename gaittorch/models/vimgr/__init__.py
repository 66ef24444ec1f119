"""VI-MGR: Das Choudhury and Tjahjadi, "Robust view-invariant multiscale gait recognition".

In the paper's order: `multiscale` (equations 7-8), `subspace` (9-15) and `voting` (16-17).
`ensemble` and `model` combine them. View detection (1-6) is in `gaittorch.views`.
"""
