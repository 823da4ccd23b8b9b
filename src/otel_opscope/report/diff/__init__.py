"""What changed between two profiles, and whether it is more than noise, load or warm-up."""
