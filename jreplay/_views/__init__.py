"""What a drawn position becomes. A view chooses a store and reads around one of its entries."""
