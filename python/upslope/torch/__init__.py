"""PyTorch modules and optimisers, under TransformerEngine's and Liger-Kernel's arguments and parameter names."""
