"""What runs on the driver: data sources, worker groups, recovery and outputs."""
