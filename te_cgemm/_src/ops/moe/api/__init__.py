"""The public functions of a mixture of experts, and the checks on their arguments."""
