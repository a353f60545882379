"""Turn a Profile and a Machine into forecasts and a plan. Nothing here touches a process, file or clock."""
