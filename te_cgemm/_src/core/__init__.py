"""What all ops share: meshes and layouts, the op contract, dispatch and the cost model."""
