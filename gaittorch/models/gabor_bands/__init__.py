"""GaborBands: Gabor texture, compared in bands, which are overlapping horizontal body parts."""
