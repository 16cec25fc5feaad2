"""PyTorch's programs: `torch.compile(model, backend="terrace")`, and `torch.export`.

It needs the `torch` extra, and `import terrace` never imports it.
"""

from terrace.torch.dynamo import backend
from terrace.torch.exported import import_program
from terrace.torch.fallbacks import FallbackWarning

__all__ = ["FallbackWarning", "backend", "import_program"]
