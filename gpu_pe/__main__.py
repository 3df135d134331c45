"""``python -m gpu_pe`` is the ``gpu-pe`` command."""

from gpu_pe.cli.main import main

raise SystemExit(main())
