// Package schema derives both halves of a config block from one Go struct: the
// spec by which Nomad parses the HCL, and the decoding of what Nomad then sends.
//
// A field's `key` tag names it, and its type picks the syntax:
//
//	string, bool, int64, []string   an attribute; use a pointer to tell unset from zero
//	map[string]string or int64      an attribute of docker's type, list(map(…))
//	the same, tagged "name,block"   a block with free keys
//	struct, *struct                 a block
//	[]struct                        repeated blocks
package schema

import (
	"iter"
	"reflect"
	"strings"

	"podns/driver/proto"
)

// field is a struct field with its tag parsed.
type field struct {
	reflect.StructField
	key      string
	freeKeys bool
}

func fields(t reflect.Type) iter.Seq[field] {
	return func(yield func(field) bool) {
		for _, f := range reflect.VisibleFields(t) {
			key, freeKeys := strings.CutSuffix(f.Tag.Get("key"), ",block")
			if key != "" && !yield(field{f, key, freeKeys}) {
				return
			}
		}
	}
}

// Spec describes T to Nomad.
func Spec[T any]() *proto.Spec { return objectSpec(reflect.TypeFor[T]()) }

func objectSpec(t reflect.Type) *proto.Spec {
	attributes := map[string]*proto.Spec{}
	for f := range fields(t) {
		attributes[f.key] = f.spec()
	}
	return &proto.Spec{Kind: &proto.Spec_Object{Object: &proto.ObjectSpec{Attributes: attributes}}}
}

func (f field) spec() *proto.Spec {
	t := deref(f.Type)
	switch {
	case f.freeKeys:
		return &proto.Spec{Kind: &proto.Spec_BlockAttrs{BlockAttrs: &proto.FieldSpec{Name: f.key, Type: typeName(t.Elem())}}}
	case t.Kind() == reflect.Struct:
		return &proto.Spec{Kind: &proto.Spec_Block{Block: &proto.BlockSpec{Name: f.key, Nested: objectSpec(t)}}}
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Struct:
		return &proto.Spec{Kind: &proto.Spec_BlockList{BlockList: &proto.BlockListSpec{Name: f.key, Nested: objectSpec(t.Elem())}}}
	default:
		return &proto.Spec{Kind: &proto.Spec_Attr{Attr: &proto.FieldSpec{Name: f.key, Type: typeName(t)}}}
	}
}

func typeName(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Slice:
		return "list(" + typeName(t.Elem()) + ")"
	case reflect.Map:
		// A job's `x { … }` and `x = { … }` both reach the client as a list of one map.
		return "list(map(" + typeName(t.Elem()) + "))"
	case reflect.Int64:
		return "number"
	default:
		return t.Kind().String()
	}
}

func deref(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}

// Keys lists the keys of T in order, those of a block as "block.key" after the block's own.
func Keys[T any]() []string { return keys(reflect.TypeFor[T](), "") }

func keys(t reflect.Type, prefix string) []string {
	var all []string
	for f := range fields(t) {
		all = append(all, prefix+f.key)
		nested := deref(f.Type)
		if nested.Kind() == reflect.Slice {
			nested = nested.Elem()
		}
		if nested.Kind() == reflect.Struct {
			all = append(all, keys(nested, prefix+f.key+".")...)
		}
	}
	return all
}
