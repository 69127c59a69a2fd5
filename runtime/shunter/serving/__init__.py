"""What the service and the command line may ask of the runtime."""
