"""The Streamlit pages. They read through `harness.analysis`, and never import torch."""
