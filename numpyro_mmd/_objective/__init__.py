"""What a fit works on: its options, parameters, working likelihood and penalised loss."""
