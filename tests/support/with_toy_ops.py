"""The command line, with the folders in toy_ops beside those of the real ops."""

from pathlib import Path

from te_cgemm._src import ops

if __name__ == "__main__":
    ops.__path__.append(str(Path(__file__).with_name("toy_ops")))
    from te_cgemm._src.tools.commands import main

    main()
