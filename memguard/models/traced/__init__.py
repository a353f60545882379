"""Run the user's code in a throwaway process. These modules import torch, and patch libraries for good."""
