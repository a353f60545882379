"""From a Profile and a Machine to forecasts and a plan. Nothing here touches a process, file or clock."""
