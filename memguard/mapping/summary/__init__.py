"""Put a map's forecast, plan and outcome into words and plots."""
