"""Rows that are linear in a normal z: PPCA, FactorAnalysis and PCCA, and the parts that they share."""
