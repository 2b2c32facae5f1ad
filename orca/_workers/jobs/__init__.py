"""The jobs that the driver sends to its workers. Each is a typed command that acts on a Worker."""
