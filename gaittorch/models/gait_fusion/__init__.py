"""GaitFusion: GaborBands, fused with a network that is trained on rendered subjects."""
