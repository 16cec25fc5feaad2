"""PyTorch's programs: `torch.compile(model, backend="terrace")`, and `torch.export`.

It needs the `torch` extra, and `import terrace` never imports it.
"""
