# Like Megatron's own Makefile when its target is out of date, this one writes into the source tree.
default:
	touch helpers_cpp*.so
