// Package soak runs many pods through their lives under random kills, beside one
// that must answer every request.
//
// SOAK_PODS sets how many lives, and SOAK_SEED the order and timing of the kills.
package soak
