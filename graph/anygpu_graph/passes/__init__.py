"""Graph passes: inlining, type inference, constant folding and rewrites."""
