"""x = mean + W z + noise that is independent across columns: what PPCA and FactorAnalysis share."""
