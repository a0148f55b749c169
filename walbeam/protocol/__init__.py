"""pgoutput, log positions and the elements that flow through the pipeline. No socket and no Beam."""
