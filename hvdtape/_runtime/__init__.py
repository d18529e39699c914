"""The running job: who takes part, and how their collectives are ordered, checked and watched."""
