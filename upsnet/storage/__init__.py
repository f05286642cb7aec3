"""How every command treats files: atomic writes, ownership, checksums and format versions."""
