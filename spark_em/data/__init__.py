"""Users' tables as sources of blocks: schemas, encoding, sequences and result columns."""
