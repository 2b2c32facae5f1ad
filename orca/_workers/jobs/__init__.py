"""What the driver has its workers do. Each job is a typed value, which acts on a Worker."""
