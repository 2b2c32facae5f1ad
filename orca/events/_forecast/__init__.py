"""The Forecaster: its calendar, its rows, its network and its forecasts."""
