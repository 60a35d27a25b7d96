"""Table files: layout detection, value parsing, and the encoding of columns as model inputs."""
