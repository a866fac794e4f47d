"""The thread in the caller that hands work to the workers and keeps them alive."""
