"""Building steps from what capture stored of PyTorch."""
