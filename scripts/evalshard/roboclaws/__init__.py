"""What stays Roboclaws' own: how its rows start, how they are graded, and its report and Opik projection."""
