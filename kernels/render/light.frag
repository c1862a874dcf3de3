#version 450
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_samplerless_texture_functions : require
#include "scene.glsl"

layout(binding = 0) uniform texture2D albedo;
layout(binding = 1) uniform texture2D depth;
layout(binding = 2) uniform texture2D sun_depth;
layout(location = 0) out vec4 picture;

void main() {
    ivec2 pixel = ivec2(gl_FragCoord.xy);
    uint height = height_of(texelFetch(depth, pixel, 0).x);
    uvec2 seen = uvec2(pixel) + slant(height);
    bool shaded = all(lessThan(seen, scene.size)) && height_of(texelFetch(sun_depth, ivec2(seen), 0).x) > height;
    vec3 light = vec3(0.0);
    for (uint lamp = 0; lamp < scene.lights; ++lamp) {
        vec2 away = vec2(uvec2(draw(~lamp, 0), draw(~lamp, 1)) % scene.size) - vec2(pixel);
        float above = 96.0 - float(height) / 1024.0, nearness = above * inversesqrt(dot(away, away) + above * above);
        light += colour(draw(~lamp, 2)) * nearness * nearness * nearness;
    }
    picture = vec4(texelFetch(albedo, pixel, 0).rgb * ((shaded ? 0.2 : 0.6) + 0.4 * light / (1.0 + light)), 1.0);
    if (scene.planted != 0 && pixel == ivec2(5, 3)) picture.g = fract(picture.g + 0.5);
}
