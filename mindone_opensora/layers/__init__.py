"""Building blocks whose parameters carry PyTorch's names."""
