"""Programs that come as files: GraphDefs, SavedModels and HLO modules."""
