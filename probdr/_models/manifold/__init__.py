"""Maps: models that place points from their distances or their neighbours."""
