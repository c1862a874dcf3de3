#version 450

layout(location = 0) flat in vec3 plate_colour;
layout(location = 0) out vec4 albedo;

void main() { albedo = vec4(plate_colour, 1.0); }
